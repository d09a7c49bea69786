import sys

from keras_gpuwatch.cli import main

sys.exit(main())
