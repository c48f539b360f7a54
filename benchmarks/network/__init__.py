"""The network benchmark: real processes on hosts behind slow links, against plain Keras on the fastest of them."""
