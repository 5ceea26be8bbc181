"""The MLflow plugin and its options."""

from collections.abc import Mapping

from hookfit import State, UsageError
from hookfit.toolkit import Tracker, TrackerConnection


class MLflow(Tracker):
    """Send the run's settings and records to MLflow, as one run however often it is resumed.

    A run that `mlflow.start_run()` has opened is joined and left open.

    Args:
        experiment: The experiment's name. It is created if need be. The default is that of
            `mlflow.set_experiment()` or `MLFLOW_EXPERIMENT_NAME`, and else the client's own.
        name: The name of a new run. The default is the name of `run_dir`.
        tracking_uri: A server's URL or a database's. The default is that of
            `mlflow.set_tracking_uri()` or `MLFLOW_TRACKING_URI`, and else the file `mlflow.db`.
        tags: Tags for the run.
        best_weights: Upload `run_dir/best.safetensors` as an artifact when the run ends.
        wait_seconds: How long the end of the run waits for what is not sent yet.

    Example:
        tracker = MLflow("mnist", tracking_uri="http://localhost:5000")
        fit(model, data, epochs=3, config={"width": 64}, plugins=[tracker, "checkpoint"])
        print(tracker.run_id)
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, object] | None = None,
        best_weights: bool = False,
        wait_seconds: float = 60,
    ) -> None:
        super().__init__(best_weights=best_weights, wait_seconds=wait_seconds)
        texts = {"experiment": experiment, "name": name, "tracking_uri": tracking_uri}
        for argument, value in texts.items():
            if value is not None and not (isinstance(value, str) and value):
                raise UsageError(f"MLflow got {argument}={value!r}. Pass text, or leave it out.")
        if tags is not None and not isinstance(tags, Mapping):
            raise UsageError(f"MLflow got tags={tags!r}. Pass a dict, such as {{'data': 'v2'}}.")
        self.experiment, self.name, self.tracking_uri = experiment, name, tracking_uri
        self.tags = tags

    def connect(self, state: State) -> TrackerConnection:
        from hookfit_mlflow.connection import Connection  # Importing mlflow takes seconds.

        return Connection(state, self.tracking_uri, self.experiment, self.name, self.tags or {})
