"""The adapters benchmark: one worker through heteps, against the same script in its plain framework."""
