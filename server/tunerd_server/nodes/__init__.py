"""Several machines. Node 0 is the daemon; each of the others connects to it, and trains when it is told to."""
