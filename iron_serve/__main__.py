from iron_serve.cli import main

main()
