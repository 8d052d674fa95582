from checkpace._cli.main import main

main()
