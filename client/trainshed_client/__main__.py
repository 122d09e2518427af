"""`python -m trainshed_client` is the `trainshed` command."""

from trainshed_client.cli import main

main()
