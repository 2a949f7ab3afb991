import pytest
from lightning.pytorch.loggers import MLFlowLogger


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    pytest.importorskip("mlflow")
    return MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns", log_model=True)
