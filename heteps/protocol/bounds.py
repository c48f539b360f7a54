"""The bounds on the requests that a server holds at once. Servers and workers keep to them, and plans count on them."""

SMALL_BYTES = 256 << 10  # a request up to this size has its connection's own memory, and never waits
POOL_BYTES = 64 << 20  # the pool lends more blocks than HETEPS_BUFFERS while all fit in so much

FULL_LOG_WRITES = 4  # a replication log is full once it has so many, and so many bytes
FULL_LOG_BYTES = 32 << 20
BACKUP_LANES = 4  # the most entries that a server has on their way at once, each over a link of its own

WORKER_LANES = 3  # in local mode, so that one fragment is sent while another is applied and a third comes back
