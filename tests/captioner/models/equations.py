"""The papers' equations as they read: one caption at a time, in float64, with nothing hoisted."""

import torch
from torch.nn import functional


def lstm(weight, bias, x, state):
    entry, forget, output, new = (weight @ torch.cat([x, state[0]]) + bias).chunk(4)
    cell = forget.sigmoid() * state[1] + entry.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell


def additive(attention, values, hidden):
    if not len(values):
        return values.sum(0)
    return attention.score((attention.key(values) + attention.query(hidden)).tanh())[:, 0].softmax(0) @ values


def prepared(model, features):
    if not model.config.normalise_features:
        return features
    roots = features.sign() * features.abs().sqrt()
    return 16 * functional.normalize(roots - roots.mean(-1, keepdim=True), dim=-1)


def regions_of(model, image):
    parts = ("regions", "grid_at_boxes") if model.config.add_grid else ("regions",)
    return torch.cat([prepared(model, image[part]) for part in parts], 1)


def top_down(model, image, tokens):
    config, name = model.config, model.config.name
    zero = (torch.zeros(config.hidden).double(),) * 2
    regions = regions_of(model, image)[image["region_mask"]]
    if config.project_regions:
        regions = model.project_regions(regions)
    if config.rectify_regions:
        regions = regions.relu()
    mean = regions.sum(0) / max(1, len(regions))
    whole_image = mean
    if name in ("cfg", "cfg-a"):
        state, concepts = zero, torch.zeros(0, config.hidden).double()
        for concept in image["concepts"][image["concepts"] >= 0]:
            state = lstm(model.concept_gates.weight, model.concept_gates.bias, model.embedding(concept), state)
            concepts = torch.cat([concepts, state[0][None]])
        whole_image = torch.cat([mean, concepts.sum(0) / max(1, len(concepts))])
    first_weight = torch.cat([model.gates_of_image.weight, model.gates_of_word.weight, model.gates_of_state.weight], 1)
    attender = speaker = zero
    for token in tokens:
        word = model.embedding(token)
        attender = lstm(first_weight, model.gates_of_image.bias, torch.cat([whole_image, word, speaker[0]]), attender)
        visual = additive(model.region_attention, regions, attender[0])
        if name != "updown":
            visual = additive(model.composition_attention, torch.stack([visual, mean]), attender[0])
        inputs = [visual, attender[0]]
        if name == "cfg-e":
            inputs.append((visual * model.word_guidance(token)).tanh())
        if name in ("cfg", "cfg-a"):
            concept = additive(model.concept_attention, concepts, attender[0])
            of_concept, of_word = model.concept_context(concept), model.word_context(word).tanh()
            context = of_concept + of_word
            if name == "cfg":
                gate = (model.fusion_of_concept(concept) + model.fusion_of_word(word)).sigmoid()
                context = gate * of_concept + (1 - gate) * of_word
            inputs.append((visual * model.context_guidance(context)).tanh())
        weight, recurrent = model.language_gates.weight, len(visual) + config.hidden
        state_last = [
            weight[:, :recurrent],
            weight[:, recurrent + config.hidden :],
            weight[:, recurrent:][:, : config.hidden],
        ]
        speaker = lstm(torch.cat(state_last, 1), model.language_gates.bias, torch.cat(inputs), speaker)
        yield model.output(speaker[0])


def cosine_weights(model, keys, query):
    cosines = functional.cosine_similarity(keys, query[None], dim=1)
    if model.config.cosine_sharpness:
        return (cosines * model.config.cosine_sharpness).softmax(0)
    return (cosines.clamp(min=0) + 1e-6) / (cosines.clamp(min=0) + 1e-6).sum()


def sda(model, image, tokens):
    first = second = (torch.zeros(model.config.hidden).double(),) * 2
    grid = prepared(model, image["grid"])
    for token in tokens:
        x = model.project_global(prepared(model, image["global"])) + model.embedding(token)
        first = lstm(
            torch.cat([model.first_of_input.weight, model.first_of_state.weight], 1), model.first_bias, x, first
        )
        x = model.project_hidden(first[0])
        if model.config.name != "sda-g":
            attended = cosine_weights(model, model.grid_key(grid), model.grid_query(first[0])) @ grid
            if model.config.name == "sda":
                labels = model.widen_label(model.label_embedding(image["labels"]))
                objects = torch.cat([regions_of(model, image), labels])[image["region_mask"].repeat(2)]
                attended = cosine_weights(model, model.object_key(objects), model.grid_key(attended)) @ objects
            x = x + model.project_attended(attended)
        weight = torch.cat([model.second_of_input.weight, model.second_of_state.weight], 1)
        second = lstm(weight, model.second_of_input.bias, x, second)
        yield model.output(second[0])


def literal_logits(model, features, index, targets):
    """For one caption of image `index`: the logits before each of its tokens."""
    image = {name: tensor[index] for name, tensor in features.items()}
    previous = torch.tensor([1, *targets[:-1]])
    return torch.stack(list((sda if model.config.name.startswith("sda") else top_down)(model, image, previous)))
