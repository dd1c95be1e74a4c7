from truetoken.cli import main

main()
