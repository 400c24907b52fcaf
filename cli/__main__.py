from pawl.cli.main import main

raise SystemExit(main())
