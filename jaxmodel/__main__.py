"""`python -m jaxmodel`."""

from jaxmodel.cli.main import main

raise SystemExit(main())
