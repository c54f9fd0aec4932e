from moego.cli import main

raise SystemExit(main())
