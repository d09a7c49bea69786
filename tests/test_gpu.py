"""On a real NVIDIA GPU only: `pytest -m gpu`."""

import subprocess
from statistics import fmean

import pytest
import workloads as w
from fitting import fit
from hardware_runs import RUNS

from keras_gpuwatch import GPUWatch

pytestmark = pytest.mark.gpu


class NvidiaSmi(w.keras.callbacks.Callback):
    """Every card's utilisation during the last epoch, by UUID."""

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.params["epochs"] - 1:
            query = ["--query-gpu=uuid,utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
            self.process = subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True)

    def on_train_end(self, logs=None):
        self.process.terminate()
        rows = [line.split(", ") for line in self.process.communicate()[0].splitlines()[:-1]]
        self.means = {uuid: fmean(float(row[1]) for row in rows if row[0] == uuid) for uuid, _ in rows}


@pytest.mark.parametrize("verdict", RUNS)
def test_the_verdict_the_card_and_its_utilisation(verdict):
    model, arguments = RUNS[verdict]()
    watch, smi = GPUWatch(require_gpu=True), NvidiaSmi()
    result = fit(model, watch, smi, **arguments)
    assert result.warned == [verdict] * (verdict != "healthy"), str(watch.report)
    assert result.history["on_gpu"][-1] == 1 and result.history["gpu_mem_mb"][-1] > 0
    assert not result.about("NaN") and not result.about("another card")
    (card,) = watch.report._run.cards
    assert result.history["gpu_util_pct"][-1] == pytest.approx(smi.means[card.uuid], abs=15)
    assert verdict != "healthy" or smi.means[card.uuid] > 70  # the card that we matched is the one at work
