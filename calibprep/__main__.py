from calibprep.cli import main

main()
