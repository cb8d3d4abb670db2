"""`python -m torch_bridge`."""

from torch_bridge.cli.main import main

raise SystemExit(main())
