"""The server on Ray Serve. deploy/ray.yaml names these parts, and docs/deploy.md explains them.

The `gateway`, in Ray's proxy, asks Ray for a `replica`, which the `router` helps to choose. It then
relays the caller to that replica's own port.
"""
