from interv.cli import main

main()
