"""`python -m dspine_trt` is the `dspine` command."""

from .cli import main

raise SystemExit(main())
