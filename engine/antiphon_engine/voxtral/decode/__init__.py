"""The process that holds vLLM. Each segment is one ordinary decode request, and its audio goes
round vLLM's request machinery. The server imports only `checkpoint`."""
