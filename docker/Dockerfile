# Antiphon with Voxtral in process. The chat model's container runs this image too.
FROM vllm/vllm-openai:v0.32.0

# `gpu,ray` gives an image for Ray's nodes.
ARG EXTRAS=gpu
# No constraints.txt here: the versions that vLLM's image came with stay as they are.
RUN --mount=type=bind,target=/src \
    uv pip install --python "$(command -v python3)" --no-cache --compile-bytecode "/src[traces,${EXTRAS}]"
# Fails, with the reason, if this vLLM lacks a fix or a hook that the decode path needs.
RUN python3 -m antiphon_engine.voxtral.check

# Weights and every compile cache land under the home folder, which is the volume.
RUN useradd --uid 10001 --create-home --home-dir /data antiphon \
    && install -d -m 700 -o antiphon /records
USER 10001
WORKDIR /data
ENV HOME=/data \
    ANTIPHON_HOST=0.0.0.0 \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000
ENTRYPOINT ["antiphon"]
CMD ["serve"]
