from tunerd.cli import main

main()
