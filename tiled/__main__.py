from tiled.cli import main

main()
