"""The processes that load torch: the zygote, and the jobs forked from it."""
