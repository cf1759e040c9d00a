"""Runs a model in a supervised process of its own, which all of a server's workers share.

The server holds a `SupervisedLink` and each worker a `WorkerLink`. The process runs `serve` round
a `HostedModel`. Every link has its own socket to it, so no audio passes through a third process.
"""
