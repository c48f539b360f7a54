from heteps.cli.main import main

main()
