from typing import Any

import click

from featshard.cli.options import PATH, device_option, moved_weights_options, precision_option, store_or_url_argument


@click.command("serve")
@store_or_url_argument
@click.option("--run", type=PATH, metavar="RUN", help="Also give this run's captions.")
@click.option("--uploads", type=PATH, metavar="DIR", help="Take uploaded images, and keep their files here.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8741, show_default=True, help="0 takes a free one.")
@click.option("--tls-cert", type=PATH, metavar="FILE", help="Serve HTTPS with this PEM certificate.")
@click.option("--tls-key", type=PATH, metavar="FILE", help="Its key, if that is a file of its own.")
@moved_weights_options
@device_option
@precision_option
def command(store: str, **options: Any) -> None:
    """Serve a store over HTTP, with a web page.

    The tokens come from FEATSHARD_TOKEN and, for uploads, FEATSHARD_UPLOAD_TOKEN. One that is not set is made
    and printed.
    """
    from featshard.cli.terminal import say
    from featshard.service import serve

    serve(store, announce=say, **options)
