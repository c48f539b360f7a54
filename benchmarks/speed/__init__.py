"""How fast heteps is: against its peers, on unequal machines, and at one server."""
