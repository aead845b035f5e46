#pragma once

namespace graphkiln {

class Builder;

// Each restates an older node in the newest opset's terms. upgrade.cpp says for which versions.
void rename_grid_sample_modes(Builder& b);
void ignore_negative_classes(Builder& b);
void resize_asymmetrically(Builder& b);
void align_regions_unshifted(Builder& b);

}  // namespace graphkiln
