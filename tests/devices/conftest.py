collect_ignore = ["stand_in.py", "same_numbers.py", "resources.py"]  # test_devices.py gives them their own processes
