"""One worker or parameter server of TensorFlow's cluster, as `TF_CONFIG` describes it."""

import tensorflow as tf

from benchmarks.speed import isolation


def main() -> None:
    isolation.require()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(
        resolver.cluster_spec(), job_name=resolver.task_type, task_index=resolver.task_id, protocol="grpc"
    ).join()


if __name__ == "__main__":
    main()
