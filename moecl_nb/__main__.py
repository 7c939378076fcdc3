from moecl_nb.cli import main

main()
