"""Entry point for `python -m edge_client`."""

from edge_client.cli import main

raise SystemExit(main())
