"""Flower's FedMedian, with fedge computing the median."""

from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedMedian

from fedge import aggregate


class FastMedian(FedMedian):
    """A drop-in replacement for FedMedian that calls `fedge.aggregate.median`."""

    def aggregate_train(self, server_round, replies):
        """Return the coordinate-wise median of the arrays in `replies`, and the aggregated metrics."""
        valid_replies, _ = self._check_and_log_replies(replies, is_train=True)
        if not valid_replies:
            return None, None
        contents = [reply.content for reply in valid_replies]
        records = [next(iter(content.array_records.values())) for content in contents]
        median = aggregate.median(
            {name: array.numpy() for name, array in record.items()} for record in records
        )
        arrays = ArrayRecord({name: Array(values) for name, values in median.items()})
        return arrays, self.train_metrics_aggr_fn(contents, self.weighted_by_key)
