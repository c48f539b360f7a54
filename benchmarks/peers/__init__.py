"""The peers benchmark: heteps against DDP, PowerSGD, post-local SGD and DiLoCo, by the time to one machine's loss."""
