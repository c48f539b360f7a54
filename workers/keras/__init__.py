"""The tf.distribute strategy, and the loop that it puts behind Keras's `fit`."""
