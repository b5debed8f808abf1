from homespun.cli.app import main

main()
