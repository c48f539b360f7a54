"""The coordinator: membership, the plan, job-wide calls and the data ledger. No socket, thread or clock."""
