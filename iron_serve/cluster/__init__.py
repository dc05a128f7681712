"""Replicas on Ray Serve, behind one address. Ray places, watches, restarts and chooses them."""
