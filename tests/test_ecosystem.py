"""The History keys in other tools. The loggers are listed first, where they would miss a callback's keys."""

import pandas as pd
import pytest
import workloads as w
from fitting import fit

from keras_gpuwatch import GPUWatch

X, Y = w.arrays(256)
keras = w.keras


def test_csv_logger_and_data_frame(tmp_path, nvml):
    logger = keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))
    history = pd.DataFrame(fit(w.dense(), logger, GPUWatch(devices=[0]), x=X, y=Y, epochs=3).history)
    logged = pd.read_csv(tmp_path / "log.csv")
    assert list(logged.gpu_util_pct) == [60] * 3 and list(logged.step_ms) == pytest.approx(
        list(history.step_ms)
    )


def test_early_stopping_can_monitor_our_keys():
    stop = keras.callbacks.EarlyStopping("on_gpu", patience=2, mode="max", restore_best_weights=True)
    watch = GPUWatch()
    assert (
        len(fit(w.dense(), stop, watch, x=X, y=Y, epochs=9).history["loss"]) == len(watch.report.epochs) == 3
    )


@pytest.mark.once
def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fit(w.dense(), keras.callbacks.TensorBoard(str(tmp_path)), GPUWatch(), x=X, y=Y, epochs=2)
    assert len(events.EventAccumulator(str(tmp_path / "train")).Reload().Tensors("epoch_step_ms")) == 2


@pytest.mark.once
def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri(tmp_path.as_uri())
    mlflow.set_experiment("watched")
    with mlflow.start_run() as run:
        fit(w.dense(), mlflow.keras.MlflowCallback(), GPUWatch(), x=X, y=Y, epochs=2)
    assert len(mlflow.MlflowClient().get_metric_history(run.info.run_id, "samples_per_sec")) == 2


@pytest.mark.once
def test_keras_tuner(tmp_path):
    tuner_module = pytest.importorskip("keras_tuner")
    speed = tuner_module.Objective("samples_per_sec", "max")
    tuner = tuner_module.GridSearch(
        lambda hp: w.dense(width=hp.Choice("width", [4, 8])), speed, directory=tmp_path
    )
    tuner.search(X, Y, epochs=2, verbose=0, callbacks=[GPUWatch(verbose=0)])
    assert [trial.score > 0 for trial in tuner.oracle.get_best_trials(2)] == [True, True]


@pytest.mark.once
def test_scikeras():
    wrappers = pytest.importorskip("scikeras.wrappers")
    from sklearn.base import clone

    def build():
        return w.dense(classes=1, loss="mse")

    regressor = clone(wrappers.KerasRegressor(build, callbacks=[GPUWatch(verbose=0)], epochs=2, verbose=0))
    assert min(regressor.fit(X, Y).history_["step_ms"]) > 0
