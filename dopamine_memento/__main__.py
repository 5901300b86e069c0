from dopamine_memento.launchers.main import main

main()
