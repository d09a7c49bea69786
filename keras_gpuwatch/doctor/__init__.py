"""Why a framework cannot use the GPU.

`gather`, `installed` and `probe` collect `facts`, and `blockers` judges them. `command` does all of
that for the terminal; `in_fit` does the part that is safe inside somebody's training.
"""
