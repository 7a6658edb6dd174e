from ascwfbp.commands.cli import main

raise SystemExit(main())
