cmake_minimum_required(VERSION 3.25)
project(demo_operators LANGUAGES CXX)

find_package(graphkiln CONFIG REQUIRED)
graphkiln_add_operators(demo SCHEMAS schemas.txt SOURCES operators.cpp)
