from hotlap.cli.app import main

main()
