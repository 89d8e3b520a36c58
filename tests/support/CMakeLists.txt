add_library(test_support STATIC main.cpp mock_device.cpp ranks.cpp support.cpp)
target_include_directories(test_support PUBLIC ..)
target_link_libraries(test_support PUBLIC headrace headrace_internal GTest::gtest)
