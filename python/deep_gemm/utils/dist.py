"""Process groups for scripts that start one process for each GPU."""

from moego._helpers.dist import dist_print, init_dist, uneven_all_gather

__all__ = ["dist_print", "init_dist", "uneven_all_gather"]
