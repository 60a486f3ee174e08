from benchbed.cli import main

main()
