from ascwfbp.cli import main

raise SystemExit(main())
