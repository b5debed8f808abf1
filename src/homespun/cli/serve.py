"""`homespun serve`."""

from typing import Annotated

from cyclopts import Parameter

import homespun
from homespun.cli.flags import ONE_OR_MORE, Device, Json, Offload, Precision, TrustRemoteCode
from homespun.display.terminal import print_json, print_notice, print_result


def serve(
    *,
    run: Annotated[list[str] | None, ONE_OR_MORE] = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    memory_limit: str | None = None,
    offload: Offload = "auto",
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Serve a live page for the runs, and their models through the OpenAI API.

    Args:
        run: Serve only these, and their bases: runs' names or folders, model folders or Hugging Face ids. The first
            is loaded at the start. Default: every run under runs/, each loaded when it is first asked for.
        host: The address to listen at. Any but this machine's loopback needs a key.
        port: The port to listen at. 0 takes a free one.
        api_key: The key that clients must send. Other users of this machine can see a flag, so it is better to set
            the environment variable HOMESPUN_API_KEY.
        memory_limit: The most memory for all the loaded models together, such as 8GB.
    """
    with homespun.serve(
        run,
        host=host,
        port=port,
        api_key=api_key,
        device=device,
        precision=precision,
        memory_limit=memory_limit,
        offload=offload,
        trust_remote_code=trust_remote_code,
    ) as server:
        if json:
            print_json({"url": server.url, "base_url": server.base_url, "models": server.models})
        else:
            print_result(server.url)
            print_notice(f"That is the page. The OpenAI API's base URL is {server.base_url}")
            print_notice(f"Models: {', '.join(server.models) or 'none yet. A run appears once it has a checkpoint.'}")
            print_notice("Ctrl-C stops the server.")
        server.wait()
