from broker_server.cli import main

raise SystemExit(main())
