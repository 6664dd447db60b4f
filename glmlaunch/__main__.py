from glmlaunch.cli.main import main

main()
