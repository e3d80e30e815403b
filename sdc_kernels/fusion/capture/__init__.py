"""Turns a forward into a torch.fx graph: known modules are read, and Dynamo captures the rest."""
