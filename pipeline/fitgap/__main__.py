from fitgap.cli import main

main()
