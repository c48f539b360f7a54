"""How a process that an engine has started finds its role, its name and its job."""
